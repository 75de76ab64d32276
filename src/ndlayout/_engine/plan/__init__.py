"""From layouts to loop nests, tiles and blocks. Everything here is plain, printable data."""
