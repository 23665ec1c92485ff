"""Makes tables and pictures from saved results. Nothing here measures."""
