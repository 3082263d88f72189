"""What training code uses to resume where it was."""
