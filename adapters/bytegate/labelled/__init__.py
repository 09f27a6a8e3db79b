"""Tools for many results at once. They use only bytegate's public names."""
