"""What is done to a prepared model with data: calibrating, refining and measuring it."""
