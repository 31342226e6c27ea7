"""Say where a leaf is wrong, how, and because of what. A verdict is only copied here."""
