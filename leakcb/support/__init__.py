"""What every layer needs: frames, private torch calls, the clock, the budgets, the console and contained errors."""
