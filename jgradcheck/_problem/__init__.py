"""What is to be checked: the function, its arguments and its constraints."""
