"""The training API: `Accelerator` and what stands behind it. Scripts import it from `rankcall` and `rankcall.utils`."""
