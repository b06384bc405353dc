"""What is found in clips, their rank, and the datasets that are made of them."""
