/* Finds the model in a folder, and knows its files by their names. */
#include "codecs/files/shards/shards.h"
#include "shmbuf/base/error.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define NUMBER "[0-9][0-9][0-9][0-9][0-9]"

bool ends_with(const char *text, const char *suffix)
{
	size_t length = strlen(text), wanted = strlen(suffix);

	return length >= wanted && !strcmp(text + length - wanted, suffix);
}

bool names_index(const char *path)
{
	return ends_with(path, "index.json");
}

bool names_folder(const char *path)
{
	struct stat info;

	return ends_with(path, "/") ||
	       (!format_of_extension(path) && !stat(path, &info) && S_ISDIR(info.st_mode));
}

size_t shard_stem_length(const char *file)
{
	return fnmatch("?*-" NUMBER "-of-" NUMBER SHARD_SUFFIX, file, 0)
		       ? 0
		       : strlen(file) - strlen("-00001-of-00004" SHARD_SUFFIX);
}

/*
 * The first pattern that any file matches decides. The two usual names are in the order in which
 * transformers takes them. A pickle is found so that the reader says what it is.
 */
static const char *const patterns[] = {
	USUAL_STEM SHARD_SUFFIX,
	USUAL_STEM INDEX_SUFFIX,
	"diffusion_pytorch_model" INDEX_SUFFIX,
	"diffusion_pytorch_model" SHARD_SUFFIX,
	"*" INDEX_SUFFIX,
	"*" SHARD_SUFFIX,
	"*.shmbuf",
	"pytorch_model.bin.index.json",
	"pytorch_model.bin",
};

static int choose(const char *folder, struct dirent **files, int count, char path[PATH_MAX])
{
	const char *found = NULL;

	for (size_t row = 0; row < ARRAY_SIZE(patterns) && !found; row++) {
		for (int i = 0; i < count; i++) {
			const char *file = files[i]->d_name;

			if (fnmatch(patterns[row], file, FNM_PERIOD))
				continue;
			if (shard_stem_length(file) && !ends_with(file, "-of-00001" SHARD_SUFFIX))
				return fail(ENOENT, "%s has the shard %s, but no %.*s" INDEX_SUFFIX,
					    folder, file, (int)shard_stem_length(file), file);
			if (found)
				return fail(
					EISDIR,
					"the directory %s holds both %s and %s; name one of them",
					folder, found, file);
			found = file;
		}
	}
	if (!found)
		return fail(EISDIR,
			    "cannot read %s: Is a directory, with no " USUAL_STEM SHARD_SUFFIX
			    " or " USUAL_STEM INDEX_SUFFIX,
			    folder);
	if (snprintf(path, PATH_MAX, "%s%s%s", folder, ends_with(folder, "/") ? "" : "/", found) >=
	    PATH_MAX)
		return fail(ENAMETOOLONG, "the path of %s in %.256s is too long", found, folder);
	return 0;
}

int find_model(const char *folder, char path[PATH_MAX])
{
	struct dirent **files;
	int count = scandir(folder, &files, NULL, alphasort);

	if (count < 0)
		return fail_errno("cannot list %s", folder);

	int err = choose(folder, files, count, path);

	while (count)
		free(files[--count]);
	free(files);
	return err;
}
