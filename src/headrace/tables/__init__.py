"""Files of rows as people save them: CSV, TSV, XLSX, JSON Lines and plain lines. They pass through in flat memory."""
