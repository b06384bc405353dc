"""The whole loop, on a simulated fleet and a simulated clock."""
