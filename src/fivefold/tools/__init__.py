"""Commands other than training: verify, generate, sweep, profile, doctor and check_static."""
