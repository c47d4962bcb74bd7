"""The same maths as torch's own, arranged for speed in float32 on a CPU. Nothing here is public."""
