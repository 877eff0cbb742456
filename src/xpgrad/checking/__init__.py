Report = check = None
