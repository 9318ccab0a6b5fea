"""Self-contained HTML reports on runs, plans and sweeps, and their shared template. Nothing here imports torch."""
