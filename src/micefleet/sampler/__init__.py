"""The sweep. It reaches blocks and methods through protocols, and knows neither Dask nor Zarr."""
