"""`hpcload launch`: start a job through the site's launcher, and again when it loses a rank."""
