"""Whether the chains converged, and the warning signs in a finished run."""
