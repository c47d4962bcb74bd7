"""Reading images and tokenising them. A run on text imports none of this, nor `models/tower.py`."""
