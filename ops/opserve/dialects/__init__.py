"""What knows a format: its operators, its files and its passes."""
