"""`ggplan check`: reads deployments from the files that describe them, plans them, and judges the plans."""
