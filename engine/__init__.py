"""The scheduler, pages and prefix cache: lists and integers, with no torch and no Ray."""
