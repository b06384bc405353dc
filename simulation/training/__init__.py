"""Train policies in simulation, by PPO and by imitation. Start at `refinement`."""
