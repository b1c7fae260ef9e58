"""Types that every other folder shares. Nothing here imports from them."""
