"""From Arrow columns to points: schema, parsing, preprocessing, blocks and sampling."""
