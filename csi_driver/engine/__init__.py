"""Steps, and what runs them. It knows no feature."""
