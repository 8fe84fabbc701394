"""An MLP whose hidden layer is shared out over a team."""
