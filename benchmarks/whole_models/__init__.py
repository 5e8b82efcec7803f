"""The models of models.py. Each module has `cases(args, device)`."""
