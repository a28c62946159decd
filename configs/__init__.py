"""The configs that the wheel ships."""
