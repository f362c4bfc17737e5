"""Which experiments to run next, for many studies at once. Every tensor starts with the axis of studies."""
