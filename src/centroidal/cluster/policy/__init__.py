"""Assignment policies: size limits, fixed centers and trimming, for every algorithm."""
