"""Our speed beside baselines, measured in one run. `plast-uring bench` and the asv suite share this."""
