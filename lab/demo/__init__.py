"""The whole loop on a simulated fleet. Start at `story`; `demonstrations` uses a dataset."""
