"""Private. What every layer needs: private torch calls, frames, the clock, the console and contained errors."""
