"""`train_step`: the forward pass, the backward pass and the optimiser's update as one compiled program."""
