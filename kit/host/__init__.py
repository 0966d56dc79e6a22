"""All that runs outside a stack. It never imports torch."""
