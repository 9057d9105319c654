"""One regression interface over networks, linear features, tables and trees."""
