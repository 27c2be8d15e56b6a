"""The IPython front end: magics, status lines and the widget panel. Only it imports IPython."""
