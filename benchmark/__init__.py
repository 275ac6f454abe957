"""Tools that work on any script or run directory. Their command lines are the public interface, not their modules."""
