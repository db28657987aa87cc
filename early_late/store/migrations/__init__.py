"""What earlier releases stored, in today's terms. No other folder knows of them."""
