"""Language models, whose files hold weights and hyperparameters but no graph: one description, and its readers."""
