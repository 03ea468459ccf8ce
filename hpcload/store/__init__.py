"""From files to rows that any rank can take."""
