"""What runs inside the script's process. It imports torch only after the script has, which may set variables first."""
