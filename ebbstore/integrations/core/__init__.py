"""What the adapters and the web responses share."""
