"""HTML pages: one offline file each. Python says what a page holds, and the scripts in data/page draw it."""
