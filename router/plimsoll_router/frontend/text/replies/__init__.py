"""An assistant's reply: learning its format from the template, and parsing and writing it."""
