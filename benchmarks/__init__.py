"""Side-by-side measurements. docs/performance.md has the method and the figures."""
