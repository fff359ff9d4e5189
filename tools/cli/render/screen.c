#include "tools/cli/render/screen.h"

#include "tools/cli/render/text.h"

#include <curses.h>
#include <poll.h>
#include <term.h>
#include <unistd.h>

#define LONGEST_WAIT_MS 1000

/* Asked first, since newterm() leaks when it fails. */
static bool terminal_is_known(void)
{
	return setupterm(NULL, STDOUT_FILENO, &(int){ 0 }) == OK && del_curterm(cur_term) == OK;
}

int screen_open(struct screen *screen)
{
	if (!terminal_is_known() || !(screen->terminal = newterm(NULL, stdout, stdin)))
		return refuse("cannot drive a terminal of the type '%s'; set TERM, or use --batch",
			      getenv("TERM") ? getenv("TERM") : "");
	cbreak();
	noecho();
	curs_set(0);
	keypad(stdscr, TRUE);
	return 0;
}

void screen_close(struct screen *screen)
{
	endwin();
	delscreen(screen->terminal);
}

/* What follows a blank line is a heading. */
static void draw_lines(const struct screen *screen, char *text, int room)
{
	bool heading = true;

	for (int row = -screen->first_line; text && row < room; row++) {
		char *line = strsep(&text, "\n");

		attrset(heading ? A_BOLD : A_NORMAL);
		if (row >= 0)
			mvaddnstr(row, 0, line, (int)text_fit(line, COLS));
		heading = !*line;
	}
}

static void draw(struct screen *screen, const void *content)
{
	int count = 0, room = MAX(LINES - 1, 1);
	char *text = NULL;
	size_t size;
	FILE *out = allocated(open_memstream(&text, &size));

	screen->print(out, COLS, content);
	fclose(out);
	for (size_t i = 0; i < size; i++)
		count += text[i] == '\n';
	screen->first_line = MAX(MIN(screen->first_line, count - room), 0);
	erase();
	draw_lines(screen, text, room);
	attrset(A_REVERSE);
	mvaddstr(room, 0, " q quits ");
	if (count > room)
		printw(" arrows scroll: lines %d to %d of %d ", screen->first_line + 1,
		       screen->first_line + room, count);
	attrset(A_NORMAL);
	refresh();
	free(text);
}

static int lines_moved_by(int key)
{
	switch (key) {
	case KEY_UP:
		return -1;
	case KEY_DOWN:
		return 1;
	case KEY_PPAGE:
		return 2 - LINES;
	case KEY_NPAGE:
	case ' ':
		return LINES - 2;
	default:
		return 0;
	}
}

static bool terminal_has_gone(void)
{
	struct pollfd input = { STDIN_FILENO };

	return poll(&input, 1, 0) > 0;
}

bool screen_show(struct screen *screen, const void *content, double seconds)
{
	double end = seconds_now() + seconds;

	for (double left = seconds; left > 0; left = end - seconds_now()) {
		draw(screen, content);
		timeout((int)MIN(left * 1e3 + 1, LONGEST_WAIT_MS));

		int key = getch();

		if (key == 'q' || key == 'Q' || stop_was_requested() || terminal_has_gone())
			return false;
		screen->first_line += lines_moved_by(key);
	}
	return true;
}
