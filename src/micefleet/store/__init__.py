"""The layout of a store: Zarr arrays for users, and the state that resumes or replays a run."""
