"""What a learner decides and measures as it trains."""
