"""`trainer report`: one self-contained page about one run or several."""
