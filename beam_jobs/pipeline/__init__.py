"""The Beam pipeline that conversions and exports share, and the launcher that runs it."""
