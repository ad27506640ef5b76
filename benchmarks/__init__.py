"""Times each feature through the interface that users call. docs/performance.md has the figures."""
