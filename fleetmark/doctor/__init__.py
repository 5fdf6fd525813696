"""What this machine can run, and what to install or change for the rest."""
