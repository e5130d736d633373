"""From views to what people and programs read: text, CSV, JSON, pictures, pages and timelines."""
